"""Archives, generator files and atomic writes."""
