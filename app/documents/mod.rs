//! Extracts the text of documents.
