"""Judging whether a device's groups are of the class that they claim.

There is one model. The mean of n views that a device sends is its class's centre, plus an offset
for its site, plus noise that shrinks with n. `noise` compares means under it, `class_model` fits
it to one class, and `verdicts` compares the classes. It reads set-aside groups too, so what it
finds follows from the ledger alone, and is lifted when later evidence goes the other way.
"""
