"""`Recommender`, its filters and explanations, and bulk jobs."""
