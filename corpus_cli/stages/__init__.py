"""The stages: plain functions of a workspace, frozen settings, an executor and a progress callback."""
