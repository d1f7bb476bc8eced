require("spec.support.operator_specs").share(12, 12)
