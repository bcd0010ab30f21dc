//! The chat screen.
