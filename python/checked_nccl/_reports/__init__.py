"""What the command and the pytest plugin share: saved reports, and their wording. No torch."""
