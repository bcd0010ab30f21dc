//! Turns paths, globs, folders and commands into attachments.
