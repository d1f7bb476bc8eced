require("spec.support.operator_specs").share(2, 12)
