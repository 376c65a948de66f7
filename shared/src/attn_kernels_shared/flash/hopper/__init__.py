"""The loops of `portable.py` as Gluon schedules for Hopper. They share its steps and masks."""
