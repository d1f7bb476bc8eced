require("spec.support.random_call_specs")(2, 3)
