//! Answers one question with a local model: `cargo run --release --example answer MODEL "QUESTION"`.

use std::io::Write;
use std::process::ExitCode;

use sconce_engine::protocol::{Event, LoadOptions, Message, Outcome, ReplyOptions, Request, Role};
use sconce_engine::{Control, Engine};

fn show(event: Event) {
    match event {
        Event::Reasoning(text) => eprint!("{text}"),
        Event::Text(text) => print!("{text}"),
        Event::Diagnostic(diagnostic) => eprintln!("{diagnostic}"),
        _ => {}
    }
    let _ = std::io::stdout().flush();
}

fn main() -> ExitCode {
    let Ok([_, model, question]) = <[String; 3]>::try_from(std::env::args().collect::<Vec<_>>()) else {
        eprintln!("usage: answer MODEL QUESTION");
        return ExitCode::from(2);
    };
    let load = Request::Load { path: model.into(), options: LoadOptions::default() };
    let reply = Request::Reply { messages: vec![Message::new(Role::User, question)], options: ReplyOptions::default() };

    let mut engine = Engine::new();
    for request in [load, reply] {
        if engine.run(request, &Control::default(), show) == Outcome::Failed {
            return ExitCode::FAILURE;
        }
    }
    println!();
    ExitCode::SUCCESS
}
