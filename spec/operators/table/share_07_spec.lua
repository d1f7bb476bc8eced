require("spec.support.operator_specs").share(7, 12)
