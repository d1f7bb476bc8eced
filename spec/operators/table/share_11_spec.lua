require("spec.support.operator_specs").share(11, 12)
