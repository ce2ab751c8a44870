"""What follows when Redis may have lost something: doubt, declarations and an admin's decision."""
