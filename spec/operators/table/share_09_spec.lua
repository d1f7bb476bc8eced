require("spec.support.operator_specs").share(9, 12)
