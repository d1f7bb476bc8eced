require("spec.support.random_call_specs")(3, 3)
