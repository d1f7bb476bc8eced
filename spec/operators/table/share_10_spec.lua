require("spec.support.operator_specs").share(10, 12)
