"""What people look at: the leaderboard, the pictures and the report."""
