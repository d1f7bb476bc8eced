require("spec.support.operator_specs").share(4, 12)
