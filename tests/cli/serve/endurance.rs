//! Many clients at once, some of which misbehave.

use serde_json::{Value, json};

use super::{CHAT, MESSAGES, Served, asking, with};
use crate::support::usage::Usage;

const CLIENTS: u64 = 16;

/// Each client sends `count` requests, and checks that each reply is the one that its request gets alone.
fn send_many(served: &Served, expected: &[(Value, String)], seed: u64, count: usize) {
    let client = |number| {
        let mut random = fastrand::Rng::with_seed(seed + number);
        for _ in 0..count {
            let (body, answer) = &expected[random.usize(..expected.len())];
            let (start, bytes) = (format!("POST {CHAT}"), body.to_string().into_bytes());
            match random.u8(..10) {
                0 => drop(served.open(&start, &[], &bytes)),
                1 => drop(served.start(CHAT, &with(body.clone(), json!({"max_tokens": 50})))),
                2 => _ = served.send(&start, &[], &bytes[..random.usize(..bytes.len())]).refusal(400),
                3 => drop(served.open(&start, &["Content-Length: 9999"], &bytes)),
                4..7 => assert_eq!(&served.says(body), answer),
                _ => {
                    let events = served.post(MESSAGES, &with(body.clone(), json!({"stream": true}))).events();
                    assert_eq!(
                        &events.iter().filter_map(|it| it["delta"]["text"].as_str()).collect::<String>(),
                        answer
                    );
                    assert_eq!(events.last().unwrap()["type"], "message_stop");
                }
            }
        }
    };
    std::thread::scope(|scope| (0..CLIENTS).for_each(|number| _ = scope.spawn(move || client(number))));
}

#[test]
fn two_thousand_requests_lose_and_cross_no_reply_and_memory_stays_flat() {
    let served = Served::new();
    let alone = |number: usize| {
        let sampled = json!({"seed": number, "temperature": 2, "think": false, "max_tokens": 6});
        let body = with(asking("tiny", &format!("{number} {}", "word ".repeat(number % 7))), sampled);
        let answer = served.says(&body);
        (body, answer)
    };
    let expected: Vec<_> = (0..40).map(alone).collect();
    assert_eq!(expected.iter().map(|(_, answer)| answer).collect::<std::collections::HashSet<_>>().len(), 40);
    let heap = || Usage::of(served.child.id()).unwrap().heap_bytes;
    send_many(&served, &expected, 0, 25);
    let warm = heap();
    send_many(&served, &expected, CLIENTS, 100);
    assert!(heap() < warm + 1_000_000, "from {warm} to {} bytes", heap());
}
