require("spec.support.operator_specs").share(3, 12)
