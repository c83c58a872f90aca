"""The parts of `SamplingParams`. Import them from `octavo.sampling_params`."""
