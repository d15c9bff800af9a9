from modeling.linenet.losses import verifier_losses
