require("spec.support.operator_specs").share(8, 12)
