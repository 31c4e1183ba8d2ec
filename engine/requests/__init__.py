"""A request's bookkeeping outside the scheduler: who sent it, what it may use, and how it is recovered."""
