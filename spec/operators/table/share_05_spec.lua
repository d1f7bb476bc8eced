require("spec.support.operator_specs").share(5, 12)
