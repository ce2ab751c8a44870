"""What the tests are written with: servers, targets, and programs that they start."""
