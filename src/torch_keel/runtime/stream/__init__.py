"""Submissions, barriers, copies and faults."""
