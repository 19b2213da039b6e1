use crate::server::{Server, send_response, serve_file};
use crate::support::*;
use sha2::{Digest, Sha256};
use std::io::Write;
use std::net::TcpListener;
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;

const UNPACKED: &str = "data/cifar-10-batches-bin";
static ARCHIVE: LazyLock<Vec<u8>> = LazyLock::new(|| create_archive("cifar-10-batches-bin", &generate_members()));

/// `cifar download`, expecting the generated members in place of the official ones.
fn create_download_command(directory: &TestDirectory, urls: &[&str]) -> Command {
    let line = |(name, bytes): &(String, Vec<u8>)| {
        format!("{}  {name}\n", Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect::<String>())
    };
    if !directory.path("sums").exists() {
        directory.write("sums", generate_members().iter().map(line).collect::<String>());
    }
    let mut command = directory.create_command("download");
    command.env("CIFAR_CHECKSUMS", "sums").args(urls.iter().flat_map(|url| ["--url", url]));
    command
}

#[track_caller]
fn assert_downloads(urls: &[&str]) -> CommandOutput {
    let directory = TestDirectory::new();
    let output = CommandOutput::from(create_download_command(&directory, urls).output().unwrap()).assert_exit_code(0);
    assert!(generate_members().iter().all(|(name, bytes)| directory.read(&format!("{UNPACKED}/{name}")) == *bytes));
    output
}

fn start_file_server() -> Server {
    Server::start(|request, _, stream| serve_file(stream, request, &ARCHIVE))
}

#[test]
fn a_download_survives_a_redirect_a_server_error_and_a_dropped_connection() {
    let server = Server::start(|request, request_index, stream| match (request.path.as_str(), request_index) {
        (_, 0) => send_response(stream, "503 Busy", 0, b""),
        ("/", _) => send_response(stream, "302 Found\r\nLocation: /moved", 0, b""),
        (_, 2) => send_response(stream, "200 OK", ARCHIVE.len(), &ARCHIVE[..100_000]),
        _ => serve_file(stream, request, &ARCHIVE),
    });
    assert_downloads(&[&server.url]);
    assert_eq!(server.requests().pop().unwrap().range_start, Some(100_000));
}

#[test]
fn a_server_that_ignores_ranges_is_read_from_the_start() {
    let server = Server::start(|_, request_index, stream| {
        send_response(
            stream,
            "200 OK",
            ARCHIVE.len(),
            &ARCHIVE[..if request_index == 0 { 5000 } else { ARCHIVE.len() }],
        )
    });
    assert_downloads(&[&server.url]);
    assert_eq!(server.requests().len(), 2);
}

#[test]
fn an_error_a_timeout_and_low_throughput_each_select_the_next_mirror() {
    let missing = Server::start(|_, _, stream| send_response(stream, "404 Not Found", 0, b""));
    let slow = |pause: u64| {
        Server::start(move |_, _, stream| {
            send_response(stream, "200 OK", ARCHIVE.len(), b"");
            ARCHIVE
                .chunks(2000)
                .map_while(|bytes| stream.write_all(bytes).ok())
                .for_each(|()| std::thread::sleep(Duration::from_millis(pause)));
        })
    };
    let (stalled, throttled, healthy) = (slow(60_000), slow(200), start_file_server());
    std::thread::scope(|scope| {
        scope.spawn(|| assert_downloads(&[&missing.url, &stalled.url, &healthy.url]));
        assert_downloads(&[&throttled.url, &healthy.url]).assert_stderr_contains(&["kB/s"]);
    });
    assert_eq!((stalled.requests().len(), healthy.requests().len()), (1, 2));
}

#[test]
fn proxy_settings_are_honoured() {
    let (directory, origin, proxy) = (TestDirectory::new(), start_file_server(), start_file_server());
    CommandOutput::from(
        create_download_command(&directory, &[&origin.url]).env("http_proxy", &proxy.url).output().unwrap(),
    )
    .assert_exit_code(0);
    assert!(origin.requests().is_empty() && proxy.requests()[0].is_proxied);
}

#[test]
fn a_socks_proxy_is_used_and_a_broken_one_is_never_bypassed() {
    let (origin, proxy) = (start_file_server(), start_file_server());
    let download_through = |proxy_url: &str| {
        let directory = TestDirectory::new();
        CommandOutput::from(
            create_download_command(&directory, &[&origin.url]).env("ALL_PROXY", proxy_url).output().unwrap(),
        )
    };
    download_through(&proxy.url.replace("http", "socks5")).assert_exit_code(0);
    assert!(proxy.requests()[0].is_proxied);
    let refusing_proxy = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = refusing_proxy.local_addr().unwrap();
    std::thread::spawn(move || refusing_proxy.incoming().for_each(drop));
    download_through(&format!("socks5://{address}")).assert_exit_code(1);
    download_through(&format!("socks9://{address}"))
        .assert_exit_code(1)
        .assert_stderr_contains(&["ALL_PROXY is not a valid proxy"]);
    assert!(origin.requests().is_empty());
}

#[cfg(target_os = "linux")]
#[test]
fn a_private_root_is_trusted_only_through_ssl_cert_file() {
    use std::io::{BufRead, BufReader};
    let directory = TestDirectory::new();
    directory.write("archive", &*ARCHIVE);
    let create = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";
    let extensions = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE";
    directory.run_in_shell(&format!("{create} -keyout ca.key -out ca.pem -subj /CN=root")).assert_exit_code(0);
    directory
        .run_in_shell(&format!(
            "{create} -keyout key.pem -out server.pem -subj /CN=server -CA ca.pem -CAkey ca.key {extensions}"
        ))
        .assert_exit_code(0);
    let mut server = directory
        .create_isolated_command("openssl")
        .args("s_server -accept 127.0.0.1:0 -key key.pem -WWW".split(' '))
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(server.stdout.take().unwrap()).lines().map(Result::unwrap);
    let url = lines.find_map(|line| Some(format!("https://{}/archive", line.strip_prefix("ACCEPT ")?))).unwrap();
    let untrusted = create_download_command(&directory, &[&url]).output();
    let trusted = create_download_command(&directory, &[&url]).env("SSL_CERT_FILE", "ca.pem").output();
    server.kill().and_then(|()| server.wait()).unwrap();
    CommandOutput::from(untrusted.unwrap()).assert_exit_code(1).assert_stderr_contains(&["UnknownIssuer"]);
    CommandOutput::from(trusted.unwrap()).assert_exit_code(0);
}

#[test]
fn an_unwritable_cache_is_read_from_its_archive() {
    let directory = TestDirectory::new();
    directory.write("data/cifar-10-binary.tar.gz", &*ARCHIVE);
    // Permissions do not stop root, so these paths are made unusable instead.
    directory.write(UNPACKED, "");
    std::fs::create_dir(directory.path("data/.cifar10.lock")).unwrap();
    CommandOutput::from(create_download_command(&directory, &[]).output().unwrap())
        .assert_exit_code(0)
        .assert_stdout_contains(&["cifar-10-binary.tar.gz"]);
    let mut command = directory.create_command(&format!("train {TINY} --epochs 8 --json"));
    assert_eq!(
        CommandOutput::from(command.env("CIFAR_CHECKSUMS", "sums").output().unwrap()).assert_exit_code(0).parse_json()
            ["data"],
        "CIFAR-10"
    );
}

#[test]
fn an_error_page_a_truncated_archive_and_a_wrong_hash_are_never_cached() {
    let mut changed = generate_members();
    changed[2].1[50] ^= 1;
    let bodies = [
        (b"<html>Sign in</html>".into(), "not a complete"),
        (ARCHIVE[..ARCHIVE.len() - 4].into(), "not a complete"),
        (create_archive("x", &changed), "data_batch_3.bin has the wrong SHA-256"),
    ];
    for (body, cause) in bodies {
        let (directory, server) =
            (TestDirectory::new(), Server::start(move |request, _, stream| serve_file(stream, request, &body)));
        let url = server.url.replace("//", "//user:secret@");
        let output = CommandOutput::from(create_download_command(&directory, &[&url]).output().unwrap())
            .assert_exit_code(1)
            .assert_stderr_contains(&[cause]);
        assert!(!output.stderr.contains("secret"));
        let remaining: Vec<_> =
            directory.path("data").read_dir().unwrap().map(|entry| entry.unwrap().file_name()).collect();
        assert_eq!(remaining, [".cifar10.lock"]);
    }
}

#[test]
fn a_failed_download_reports_the_url_and_starts_no_run() {
    let (directory, server) =
        (TestDirectory::new(), Server::start(|_, _, stream| send_response(stream, "403 Forbidden", 0, b"")));
    let output = CommandOutput::from(directory.create_command("train").env("CIFAR_URL", &server.url).output().unwrap());
    output.assert_exit_code(1).assert_stderr_contains(&[
        "~kriz/cifar-10-binary.tar.gz",
        "save it as data",
        "--data shapes",
    ]);
    assert_eq!(directory.path("runs").read_dir().unwrap().count(), 0);
}

#[test]
fn unofficial_files_are_not_taken_for_cifar10() {
    let (directory, server) = (TestDirectory::new(), start_file_server());
    directory
        .run(&format!("download --url {}", server.url))
        .assert_exit_code(1)
        .assert_stderr_contains(&["wrong SHA-256"]);
    generate_members().iter().for_each(|(name, bytes)| directory.write(&format!("{UNPACKED}/{name}"), bytes));
    directory.run("train").assert_exit_code(1).assert_stderr_contains(&["damaged or changed", "--data data"]);
}

#[test]
fn two_processes_share_one_download() {
    let directory = TestDirectory::new();
    let server = Server::start(|request, _, stream| {
        std::thread::sleep(Duration::from_millis(300));
        serve_file(stream, request, &ARCHIVE);
    });
    for child in [(); 2].map(|()| create_download_command(&directory, &[&server.url]).spawn().unwrap()) {
        CommandOutput::from(child.wait_with_output().unwrap()).assert_exit_code(0);
    }
    assert_eq!(server.requests().len(), 1);
}

#[test]
fn only_the_expected_members_are_unpacked() {
    let (directory, mut members) = (TestDirectory::new(), generate_members());
    members
        .extend(["../../escaped.txt", "._data_batch_1.bin", "readme.html"].map(|name| (name.into(), b"other".into())));
    directory.write("data/cifar-10-binary.tar.gz", create_archive("cifar-10-batches-bin", &members));
    CommandOutput::from(create_download_command(&directory, &[]).output().unwrap()).assert_exit_code(0);
    assert_eq!(directory.path(UNPACKED).read_dir().unwrap().count(), 7);
    assert!(!directory.path("escaped.txt").exists());
}
