//! A model's template can neither end the chat nor go on running once it is refused.

use crate::support::pty::{IDLE, Pty};
use crate::support::usage::Usage;
use crate::support::{Sandbox, process, wait_until};
use crate::{open, with_cases};

/// A template each of whose branches does harm when the last message names it.
const TEMPLATE: &str =
    "{% set asked = messages[-1].content %}{% set a = namespace(x=[1]) %}{% set b = namespace(x=[1]) %}
{% if asked == 'cycle' %}{% set a.x = a %}{% set b.x = b %}{{ a == b }}
{% elif asked == 'double' %}{% for _ in range(40) %}{% set a.x = a.x + a.x %}{% endfor %}{{ a.x | sort | length }}
{% elif asked == 'width' %}{{ '{:5000000000}'.format('a') }}
{% elif asked == 'printf' %}{{ '%5000000000s' | format('a') }}
{% elif asked == 'forever' %}{% for _ in range(60) %}{% set a.x = [a.x, a.x] %}{% set b.x = [b.x, b.x] %}{% endfor %}
{{ a.x == b.x }}
{% endif %}{% for m in messages %}{{ m.content }}{% endfor %}";

fn open_with_template() -> (Sandbox, Pty) {
    let sandbox = with_cases(&["qwen3"]);
    sandbox.write("qwen3/chat_template.jinja", TEMPLATE);
    let mut chat = open(&sandbox, &["./qwen3"]);
    chat.run("/set max-tokens 3");
    (sandbox, chat)
}

#[test]
fn a_harmful_template_is_refused_leaves_nothing_running_and_works_again() {
    let (memory, time) = ("ran out of memory", "passed its limit of 11 s");
    for (harm, causes) in [
        ("cycle", &["overflowed its stack"][..]),
        // The list fills the memory only after some seconds of a whole core.
        ("double", &[memory, time]),
        ("width", &[memory]),
        ("printf", &["steps."]),
        ("forever", &[time]),
    ] {
        let (_sandbox, mut chat) = open_with_template();
        let before = Usage::so_far(&chat);
        chat.send(harm).see("error template-failed");
        assert!(causes.iter().any(|cause| chat.shows(cause)), "{}", chat.screen());
        assert!(process::children(chat.id()).is_empty(), "{harm}");
        assert!(Usage::so_far(&chat).peak_bytes < before.peak_bytes + (30 << 20), "{harm}");
        chat.ctrl('u').see(IDLE).run("Hi").ctrl('o').see("first token").send("/exit").exits_with(0);
    }
}

#[test]
fn a_running_template_ends_when_the_chat_is_killed() {
    let (_sandbox, mut chat) = open_with_template();
    let [child] = process::children(chat.id())[..] else { panic!("the template has one process") };
    let time = || Usage::of(child).unwrap().time;
    let idle = time();
    chat.send("forever").wait_until("the template to run", |_| (time() - idle).as_millis() > 50);
    chat.signal(libc::SIGKILL);
    wait_until("the template ends", || {
        assert!(Usage::of(child).is_none_or(|usage| usage.time.as_secs() < 3), "it runs on to its time limit");
        !process::is_alive(child)
    });
}

#[test]
fn a_templates_process_that_was_killed_while_idle_is_replaced() {
    let (_sandbox, mut chat) = open_with_template();
    let [child] = process::children(chat.id())[..] else { panic!("the template has one process") };
    // SAFETY: `kill` takes no pointer, and the chat has not waited for its child, so the id is still the child's.
    assert_eq!(unsafe { libc::kill(child as libc::pid_t, libc::SIGKILL) }, 0);
    wait_until("it ends", || !process::is_alive(child));
    assert!(!chat.run("Hi").ctrl('o').see("first token").shows("template-failed"));
}

#[test]
fn a_template_that_could_not_be_started_is_tried_again() {
    let (_sandbox, mut chat) = open_with_template();
    chat.send("width").see("error template-failed");
    // With no file to spare there are no pipes. Unlike a limit on processes, this one holds for root too.
    process::limit(chat.id(), libc::RLIMIT_NOFILE, 8);
    chat.ctrl('u').see(IDLE).send("Hi").see("The system refused a thread or a process");
    process::limit(chat.id(), libc::RLIMIT_NOFILE, 1024);
    chat.ctrl('u').see(IDLE).run("Hi").ctrl('o').see("first token");
}
