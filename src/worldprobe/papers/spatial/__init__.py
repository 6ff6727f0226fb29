"""The spatial study: the experiments of Tehenan et al., their controls, and the verdicts."""
