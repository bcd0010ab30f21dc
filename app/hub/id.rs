use std::fmt;

/// `owner/name`, or `owner/name:TAG` for one GGUF quantization. Owner and name are safe in a path and in a URL.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HubId {
    repository: String,
    tag: Option<String>,
}

impl HubId {
    /// Also takes the address of the repository's page.
    pub fn parse(text: &str) -> Option<Self> {
        let sites = ["https://huggingface.co/", "https://hf.co/", "huggingface.co/", "hf.co/"];
        let text = sites.iter().find_map(|site| text.strip_prefix(site)).unwrap_or(text).trim_end_matches('/');
        let (repository, tag) = text.split_once(':').map_or((text, None), |(repository, tag)| (repository, Some(tag)));
        let (owner, name) = repository.split_once('/')?;
        let valid = is_name(owner) && is_name(name) && tag != Some("");
        valid.then(|| Self { repository: repository.to_owned(), tag: tag.map(str::to_owned) })
    }

    pub(super) fn from_folder_name(folder: &str) -> Option<Self> {
        Self::parse(&folder.strip_prefix("models--")?.replacen("--", "/", 1))
    }

    pub(super) fn folder_name(&self) -> String {
        format!("models--{}", self.repository.replace('/', "--"))
    }

    pub fn repository(&self) -> &str {
        &self.repository
    }

    pub fn tag(&self) -> Option<&str> {
        self.tag.as_deref()
    }

    pub(super) fn with_tag(&self, tag: &str) -> Self {
        Self { repository: self.repository.clone(), tag: Some(tag.to_owned()) }
    }
}

/// The Hub's rule for an owner or a name. It also vets the hashes that become file names in the cache.
pub(super) fn is_name(text: &str) -> bool {
    (1..=96).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
        && !text.starts_with(['.', '-'])
        && !text.ends_with(['.', '-'])
        && !text.contains("..")
        && !text.contains("--")
}

impl fmt::Display for HubId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.repository)?;
        self.tag.as_ref().map_or(Ok(()), |tag| write!(f, ":{tag}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_survives_its_folder_name() {
        let id = HubId::parse("https://huggingface.co/ibm-granite/granite-3.1_x/").unwrap();
        assert_eq!(id.folder_name(), "models--ibm-granite--granite-3.1_x");
        assert_eq!(HubId::from_folder_name(&id.folder_name()), Some(id));
    }

    #[test]
    fn paths_are_not_ids() {
        for text in ["a", "../b", "a/..", "./b", "/b", "a/b/c", "a/b:", "a--b/c", "a/b c", "a\\b/c", "a/b?x"] {
            assert_eq!(HubId::parse(text), None, "{text}");
        }
    }
}
