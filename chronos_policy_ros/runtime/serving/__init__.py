"""Parts of the policy server: observation buffering and request scheduling."""
