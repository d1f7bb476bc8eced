return require("tycho.models.encoders.roberta").xlm
