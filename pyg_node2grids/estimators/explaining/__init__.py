"""Why a model predicts what it does: as masks for one node, and as named columns for many."""
