"""A pass on several devices: each runs its own smaller pass, with one sum where that is needed."""
