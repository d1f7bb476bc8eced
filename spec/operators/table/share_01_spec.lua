require("spec.support.operator_specs").share(1, 12)
