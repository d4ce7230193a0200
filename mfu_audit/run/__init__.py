"""The whole run: step logs, failures, slow ranks, silent corruption, checkpoint intervals."""
