require("spec.support.random_call_specs")(1, 3)
