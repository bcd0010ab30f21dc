//! Conversations that take turns keep their KV caches.

use serde_json::{Value, json};

use super::{CHAT, Served, user};

struct Talk {
    messages: Vec<Value>,
    /// The tokens that the last request left in the cache.
    held: u64,
}

impl Talk {
    fn new(system: &str) -> Self {
        Self { messages: vec![json!({"role": "system", "content": system})], held: 0 }
    }

    /// Returns how many tokens were cached, and how many the conversation had before.
    fn say(&mut self, served: &Served, text: &str) -> (u64, u64) {
        self.messages.push(user(text));
        let reply = served.post(CHAT, &json!({"model": "greeter", "messages": self.messages})).json(200);
        self.messages.push(reply["choices"][0]["message"].clone());
        let count = |pointer| reply.pointer(pointer).unwrap().as_u64().unwrap();
        let before = std::mem::replace(&mut self.held, count("/usage/total_tokens") - 1);
        (count("/usage/prompt_tokens_details/cached_tokens"), before)
    }
}

#[test]
fn alternating_conversations_read_only_their_new_tokens_and_share_a_system_prompt() {
    let (served, system) = (Served::new(), "rules ".repeat(100));
    let (mut cats, mut dogs) = (Talk::new(&system), Talk::new(&system));
    assert_eq!(cats.say(&served, "c").0, 0);
    assert!(dogs.say(&served, "d").0 > 600);
    for _ in 0..3 {
        for talk in [&mut cats, &mut dogs] {
            let (cached, before) = talk.say(&served, "More");
            assert_eq!(cached, before);
        }
    }
}

#[test]
fn side_requests_do_not_evict_a_conversation() {
    let served = Served::new();
    let mut main = Talk::new("Main");
    main.say(&served, "Q");
    for sides in [12, 30] {
        // Each is sent twice, as a client that retries does.
        for side in (0..2 * sides).map(|count| count / 2) {
            Talk::new(&format!("{side} of {sides}: {}", "title ".repeat(50))).say(&served, "Q");
        }
        let (cached, before) = main.say(&served, "More");
        assert_eq!(cached, before);
    }
}
