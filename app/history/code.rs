//! A conversation's id as the command line spells it.

use sconce_session::Id;

/// How many digits are shown, and the fewest that name a conversation.
pub const SHORT: usize = 8;

/// All 16 hexadecimal digits. The lowest byte comes first, because the ids of one run differ only there.
pub fn whole(id: Id) -> String {
    format!("{:016x}", id.swap_bytes())
}

pub fn short(id: Id) -> String {
    whole(id)[..SHORT].to_owned()
}
