"""Extension points: users' ops, gradient functions, backends and plug-ins."""
