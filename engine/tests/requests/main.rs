//! The engine through its public interface, on tiny models: random ones, and ones that recite a script.

mod adapters;
mod cache;
mod context;
mod defaults;
mod diffusion;
mod draft_model;
mod endings;
mod formats;
mod gguf;
mod heads;
mod limits;
mod loading;
mod manual;
mod memory;
mod ollama;
mod penalties;
mod picture_files;
mod pictures;
mod projectors;
mod prompts;
mod published;
mod quantize;
mod read_ahead;
mod reasoning;
mod replies;
mod same_bits;
mod schemas;
mod scripted;
mod shared_cache;
mod speculation;
mod support;
mod tools;

use sconce_assemble as assemble;
