"""Tool calls: a description of each way that models write them, and the parser and grammar that follow from it."""
