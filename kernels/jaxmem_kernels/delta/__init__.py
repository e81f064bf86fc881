"""The gated delta rule, which is the recurrence of a linear-attention head."""
