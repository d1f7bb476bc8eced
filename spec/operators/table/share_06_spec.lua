require("spec.support.operator_specs").share(6, 12)
