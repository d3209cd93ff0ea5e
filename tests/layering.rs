//! Checks that sibling modules import each other in one direction only, as crates must.
//!
//! A module depends on a sibling if it or a descendant names anything in that sibling, directly or through a `use` in
//! another module. Parents and children may name each other. Code under `#[cfg(test)]` is ignored.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// The segments of a path. A module's own path starts with `crate`.
type Segments = Vec<String>;

#[derive(Default)]
struct Module {
    /// Every path in its code, as written.
    paths: Vec<Segments>,
    /// The path that each name in a `use` stands for.
    imports: BTreeMap<String, Segments>,
}

#[derive(Default)]
struct Crate {
    modules: BTreeMap<Segments, Module>,
}

fn append(path: &[String], segment: impl ToString) -> Segments {
    [path, &[segment.to_string()]].concat()
}

fn is_punct(token: &TokenTree, expected: char) -> bool {
    matches!(token, TokenTree::Punct(punct) if punct.as_char() == expected)
}

fn is_item_end(token: &TokenTree) -> bool {
    is_punct(token, ';') || matches!(token, TokenTree::Group(group) if group.delimiter() == Delimiter::Brace)
}

fn is_test_attribute(token: &TokenTree) -> bool {
    let TokenTree::Group(group) = token else { return false };
    let text = group.stream().to_string().replace(' ', "");
    text == "cfg(test)" || text.starts_with("cfg(all(test,")
}

/// Consumes a path or `use` tree, and adds each of its paths to `paths` with the name that it would import.
fn parse_tree(tokens: &mut &[TokenTree], prefix: &[String], paths: &mut Vec<(String, Segments)>) {
    match *tokens {
        [TokenTree::Ident(name), first, second, rest @ ..] if is_punct(first, ':') && is_punct(second, ':') => {
            *tokens = rest;
            parse_tree(tokens, &append(prefix, name), paths);
        }
        [TokenTree::Ident(name), TokenTree::Ident(keyword), TokenTree::Ident(alias), rest @ ..] if keyword == "as" => {
            *tokens = rest;
            paths.push((alias.to_string(), append(prefix, name)));
        }
        [TokenTree::Ident(name), rest @ ..] => {
            *tokens = rest;
            let path = if name == "self" && !prefix.is_empty() { prefix.to_vec() } else { append(prefix, name) };
            paths.push((path[path.len() - 1].clone(), path));
        }
        [TokenTree::Group(group), rest @ ..] if group.delimiter() == Delimiter::Brace => {
            *tokens = rest;
            for mut branch in Vec::from_iter(group.stream()).split(|token| is_punct(token, ',')) {
                parse_tree(&mut branch, prefix, paths);
            }
        }
        // A glob, generic arguments or the end of a list.
        _ => paths.push((String::new(), prefix.to_vec())),
    }
}

impl Crate {
    fn load(root_file: &Path) -> Crate {
        let mut loaded = Crate::default();
        loaded.scan_file(root_file, &["crate".into()], root_file.parent().unwrap());
        loaded
    }

    fn scan_file(&mut self, file: &Path, module: &[String], directory: &Path) {
        let text = std::fs::read_to_string(file).unwrap_or_else(|error| panic!("{}: {error}", file.display()));
        self.scan_tokens(text.parse().unwrap(), module, directory);
    }

    /// `directory` holds the files of the module's children.
    fn scan_tokens(&mut self, stream: TokenStream, module: &[String], directory: &Path) {
        let (tokens, mut paths, mut imports) = (Vec::from_iter(stream), Vec::new(), Vec::new());
        let mut tokens = &tokens[..];
        loop {
            match tokens {
                [hash, attribute, rest @ ..] if is_punct(hash, '#') && is_test_attribute(attribute) => {
                    tokens = rest.iter().position(is_item_end).map_or(&[], |end| &rest[end + 1..]);
                }
                [TokenTree::Ident(keyword), TokenTree::Ident(name), body, rest @ ..] if keyword == "mod" => {
                    let (child, directory) = (append(module, name), directory.join(name.to_string()));
                    match (body, directory.with_extension("rs")) {
                        (TokenTree::Group(body), _) => self.scan_tokens(body.stream(), &child, &directory),
                        (_, file) if file.exists() => self.scan_file(&file, &child, &directory),
                        _ => self.scan_file(&directory.join("mod.rs"), &child, &directory),
                    }
                    tokens = rest;
                }
                [TokenTree::Ident(keyword), rest @ ..] if keyword == "use" => {
                    tokens = rest;
                    parse_tree(&mut tokens, &[], &mut imports);
                }
                [TokenTree::Ident(_), first, second, ..] if is_punct(first, ':') && is_punct(second, ':') => {
                    parse_tree(&mut tokens, &[], &mut paths);
                }
                [token, rest @ ..] => {
                    if let TokenTree::Group(group) = token {
                        self.scan_tokens(group.stream(), module, directory);
                    }
                    tokens = rest;
                }
                [] => break,
            }
        }
        let module = self.modules.entry(module.to_vec()).or_default();
        module.paths.extend(paths.into_iter().chain(imports.clone()).map(|(_, path)| path));
        module.imports.extend(imports);
    }

    /// The innermost module that `path` names from within `module`. For another crate's path, that is `module`.
    fn resolve_path(&self, module: &[String], path: &[String]) -> Segments {
        let Some((first, rest)) = path.split_first() else { return module.to_vec() };
        let child = append(module, first);
        match (first.as_str(), self.modules[module].imports.get(first)) {
            ("crate", _) => self.resolve_path(&module[..1], rest),
            ("super", _) => self.resolve_path(&module[..module.len() - 1], rest),
            ("self", _) => self.resolve_path(module, rest),
            _ if self.modules.contains_key(&child) => self.resolve_path(&child, rest),
            (_, Some(import)) if import[0] != *first => self.resolve_path(module, &[import, rest].concat()),
            _ => module.to_vec(),
        }
    }

    /// Each dependency between siblings that is part of a cycle, as text.
    fn find_cyclic_imports(&self) -> Vec<String> {
        let mut dependencies = BTreeMap::<Segments, BTreeSet<Segments>>::new();
        for (source, module) in &self.modules {
            for target in module.paths.iter().map(|path| self.resolve_path(source, path)) {
                if let Some(depth) = source.iter().zip(&target).position(|(left, right)| left != right) {
                    dependencies.entry(source[..=depth].to_vec()).or_default().insert(target[..=depth].to_vec());
                }
            }
        }
        let is_reachable = |from, to| {
            let (mut visited, mut pending) = (BTreeSet::new(), vec![from]);
            while let Some(module) = pending.pop() {
                pending.extend(dependencies.get(module).into_iter().flatten().filter(|&next| visited.insert(next)));
            }
            visited.contains(to)
        };
        let edges = dependencies.iter().flat_map(|(source, targets)| targets.iter().map(move |it| (source, it)));
        let cyclic = edges.filter(|&(source, target)| is_reachable(target, source));
        cyclic.map(|(source, target)| format!("{} -> {}", source.join("::"), target.join("::"))).collect()
    }
}

/// Every package in `workspace` or up to two directories beneath it, relative to `workspace`.
fn list_packages(workspace: &Path) -> Vec<PathBuf> {
    let list_entries = |directory: &Path| directory.read_dir().into_iter().flatten().map(|it| it.unwrap().path());
    let directories = list_entries(workspace).filter(|path| !path.ends_with("target"));
    let directories = directories.flat_map(|directory| list_entries(&directory).chain([directory]));
    let packages = directories.filter(|directory| directory.join("Cargo.toml").exists());
    packages.map(|package| package.strip_prefix(workspace).unwrap().into()).collect()
}

#[test]
fn sibling_modules_have_no_import_cycles() {
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let (packages, mut report) = (list_packages(workspace), String::new());
    assert!(packages.contains(&"transports/shm".into()), "the packages were not found: {packages:?}");
    for package in &packages {
        for root_file in ["src/lib.rs", "src/main.rs", "main.rs"].map(|name| workspace.join(package).join(name)) {
            let imports = if root_file.exists() { Crate::load(&root_file).find_cyclic_imports() } else { Vec::new() };
            report.extend(imports.iter().map(|import| format!("{}: {import}\n", package.display())));
        }
    }
    assert!(report.is_empty(), "these imports form cycles; move what both sides need to a lower module:\n{report}");
}

#[test]
fn cycles_are_found_through_re_exports_and_among_submodules() {
    let source = r#"
        pub use first::Item as Renamed;
        mod first { use crate::{second::{self, Other}, leaf::*}; }
        mod second { mod inner { fn run() { call!(crate::Renamed::new()); } } }
        mod leaf {
            /// [`crate::first`]
            const TEXT: &str = "crate::first::Item";
            #[cfg(test)]
            mod tests { use crate::first::Item; }
            use left::Left;
            mod left { fn run() { super::right::run() } }
            mod right { use super::Left; }
        }"#;
    let mut scanned = Crate::default();
    scanned.scan_tokens(source.parse().unwrap(), &["crate".into()], Path::new(""));
    let expected = [
        "crate::first -> crate::second",
        "crate::leaf::left -> crate::leaf::right",
        "crate::leaf::right -> crate::leaf::left",
        "crate::second -> crate::first",
    ];
    assert_eq!(scanned.find_cyclic_imports(), expected);
}
