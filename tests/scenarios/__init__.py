"""The guarantees, judged at a target in another process. They also run on other stores."""
