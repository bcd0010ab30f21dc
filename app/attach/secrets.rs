//! Recognizes private keys and credentials, which are attached only when the user names their file.

/// Files that other programs keep credentials in, in lower case.
const NAMES: [&str; 19] = [
    ".envrc",
    ".git-credentials",
    ".htpasswd",
    ".netrc",
    ".npmrc",
    ".pgpass",
    ".pypirc",
    "_netrc",
    "auth.json",
    "id_dsa",
    "id_ecdsa",
    "id_ed25519",
    "id_rsa",
    "kubeconfig",
    "local.settings.json",
    "stored_tokens",
    "token",
    "token.json",
    "wp-config.php",
];
const EXTENSIONS: [&str; 11] =
    ["env", "jks", "kdbx", "key", "keystore", "ovpn", "p12", "pfx", "ppk", "tfstate", "tfvars"];
/// The endings of a file of variables such as `env.production` or `app.env.local`.
const ENVIRONMENTS: [&str; 6] = ["dev", "development", "local", "prod", "production", "staging"];
/// Words that mark a file of data or settings. With another extension, as in `secrets.py`, the file is source code.
const WORDS: [&str; 7] = ["apikey", "api_key", "credential", "credentials", "passwords", "secret", "secrets"];
const DATA_EXTENSIONS: [&str; 11] =
    ["", "cfg", "conf", "csv", "ini", "json", "properties", "toml", "txt", "yaml", "yml"];

/// The prefixes that issuers give their tokens so that scanners can find them, each with the least length of the rest.
const TOKENS: [(&str, usize); 20] = [
    ("AGE-SECRET-KEY-1", 58),
    ("AIza", 35),
    ("AKIA", 16),
    ("ASIA", 16),
    ("gho_", 36),
    ("ghp_", 36),
    ("ghr_", 36),
    ("ghs_", 36),
    ("ghu_", 36),
    ("github_pat_", 60),
    ("glpat-", 20),
    ("gsk_", 48),
    ("hf_", 34),
    ("npm_", 36),
    ("pypi-AgE", 50),
    ("rk_live_", 24),
    ("sk-", 40),
    ("sk_live_", 24),
    ("xoxb-", 30),
    ("xoxp-", 30),
];

pub fn is_secret_name(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let name = [".backup", ".bak", ".old", "~"].iter().find_map(|copy| name.strip_suffix(copy)).unwrap_or(&name);
    let (stem, extension) = name.rsplit_once('.').unwrap_or((name, ""));
    let is_marked = |word: &&str| {
        let is_last = stem.strip_suffix(word).is_some_and(|before| !before.ends_with(char::is_alphanumeric));
        is_last || stem.split('.').next() == Some(word)
    };
    NAMES.contains(&name)
        || EXTENSIONS.contains(&extension)
        || name.starts_with(".env.")
        || (stem.rsplit('.').next() == Some("env") && ENVIRONMENTS.contains(&extension))
        || (DATA_EXTENSIONS.contains(&extension) && (WORDS.iter().any(is_marked) || stem.starts_with("client_secret")))
}

pub fn holds_secret(text: &str) -> bool {
    holds_private_key(text) || TOKENS.iter().any(|&(prefix, length)| holds_token(text, prefix, length))
}

/// Finds PEM's header with a key after it, also in a JSON string. Code that only names the header has no key there.
fn holds_private_key(text: &str) -> bool {
    /// An encrypted or armored key has a few lines of fields before its Base64.
    const REACH: usize = 300;
    const BASE64_RUN: usize = 40;
    text.match_indices("PRIVATE KEY").any(|(at, _)| {
        let after = &text.as_bytes()[at..text.len().min(at + REACH)];
        let is_header = after.starts_with(b"PRIVATE KEY-----") || after.starts_with(b"PRIVATE KEY BLOCK-----");
        let mut runs = after.split(|byte| !byte.is_ascii_alphanumeric() && !b"+/".contains(byte));
        is_header && runs.any(|run| run.len() >= BASE64_RUN)
    })
}

fn holds_token(text: &str, prefix: &str, length: usize) -> bool {
    const LONGEST_TOKEN: usize = 200;
    let is_in_token = |byte: &u8| byte.is_ascii_alphanumeric() || b"_-".contains(byte);
    text.match_indices(prefix).any(|(at, _)| {
        let (before, after) = (&text.as_bytes()[..at], &text.as_bytes()[at + prefix.len()..]);
        // A prefix may also occur by chance in Base64.
        let starts_word = before.last().is_none_or(|byte| !is_in_token(byte) && !b"+/".contains(byte));
        let rest = &after[..after.iter().take(LONGEST_TOKEN).take_while(|byte| is_in_token(byte)).count()];
        starts_word && rest.len() >= length && looks_random(rest)
    })
}

/// Tells a token from a long identifier, and from a placeholder in a manual.
fn looks_random(token: &[u8]) -> bool {
    let count = |is_kind: fn(&u8) -> bool| token.iter().filter(|byte| is_kind(byte)).count();
    let mut distinct = token.to_vec();
    distinct.sort_unstable();
    distinct.dedup();
    distinct.len() >= 8
        && (count(u8::is_ascii_uppercase) + count(u8::is_ascii_digit)) * 4 >= token.len()
        && count(u8::is_ascii_punctuation) * 8 <= token.len()
        && !token.ends_with(b"EXAMPLE")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_of_credentials_are_told_from_code_about_them() {
        let secret = ".env .env.local prod.env id_rsa server.KEY credentials secrets.prod.yaml gcp-credentials.json \
                      client_secret_12.apps.json terraform.tfstate.backup .netrc api_key.txt env.production app.env.local";
        let harmless = "secrets.rs credentials.py id_rsa.pub env.rs secretary.txt tokenizer.json token.rs keys.md";
        secret.split(' ').for_each(|name| assert!(is_secret_name(name), "{name}"));
        harmless.split(' ').for_each(|name| assert!(!is_secret_name(name), "{name}"));
    }

    #[test]
    fn keys_and_tokens_are_told_from_mentions_of_them() {
        let mut random = fastrand::Rng::with_seed(7);
        let mut letters = |length| (0..length).map(|_| random.alphanumeric()).collect::<String>();
        let header = |kind: &str| format!("-----BEGIN {kind}-----");
        for text in [
            format!("{}\n{}\n", header("OPENSSH PRIVATE KEY"), letters(70)),
            format!("{}\r\nProc-Type: 4,ENCRYPTED\r\n\r\n{}", header("RSA PRIVATE KEY"), letters(64)),
            format!("{}\n\n{}", header("PGP PRIVATE KEY BLOCK"), letters(64)),
            format!(r#"{{"private_key": "{}\n{}\n"}}"#, header("PRIVATE KEY"), letters(64)),
            format!("token = \"hf_{}\"", letters(34)),
            format!("https://x:ghp_{}@host", letters(36)),
            format!("GH_TOKEN=ghs_{}", letters(36)),
            format!("ASIA{}", letters(16).to_uppercase()),
            format!("KEY=sk-proj-{}", letters(100)),
            format!("AKIA{}", letters(16).to_uppercase()),
        ] {
            assert!(holds_secret(&text), "{text}");
        }
        for text in [
            format!("if line == \"{}\" {{ parse(line) }}", header("PRIVATE KEY")),
            format!("{}\n{}", header("CERTIFICATE"), letters(64)),
            format!("HF_TOKEN=hf_{}", "X".repeat(34)),
            format!("data:{}AIza{}", letters(20), letters(60)),
            "hf_hub_download_to_a_folder_with_a_long_name_v2()".to_owned(),
            "AKIAIOSFODNN7EXAMPLE".to_owned(),
        ] {
            assert!(!holds_secret(&text), "{text}");
        }
    }
}
