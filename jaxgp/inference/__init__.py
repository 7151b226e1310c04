"""GP conditioning, the DNN2GP posteriors and evidence tuning."""
