"""Render each public function's result as terminal text, and choose its exit code."""
