"""What a supervised study reports: its notes, scores, tables and plots."""
