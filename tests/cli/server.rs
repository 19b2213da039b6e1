//! A loopback HTTP server whose every byte a test controls.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

const SOCKS_VERSION: u8 = 5;

#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    pub path: String,
    /// The first byte of the `Range` header.
    pub range_start: Option<usize>,
    pub is_proxied: bool,
}

pub struct Server {
    pub url: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    /// `handler` receives each request and its index. As a proxy, the server handles
    /// tunnelled requests itself.
    pub fn start(handler: impl Fn(&Request, usize, &mut TcpStream) + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self { url: format!("http://{}", listener.local_addr().unwrap()), requests: Arc::default() };
        let (requests, handler) = (server.requests.clone(), Arc::new(handler));
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let (requests, handler) = (requests.clone(), handler.clone());
                std::thread::spawn(move || {
                    let request = read_request(&mut stream, false);
                    let request_index =
                        requests.lock().map(|mut requests| (requests.len(), requests.push(request.clone())).0).unwrap();
                    handler(&request, request_index, &mut stream);
                });
            }
        });
        server
    }

    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }
}

/// The SOCKS5 handshake, without authentication, for an IPv4 destination.
fn accept_socks_connection(stream: &mut TcpStream) {
    let mut greeting = [0; 2];
    stream.read_exact(&mut greeting).unwrap();
    stream.read_exact(&mut vec![0; greeting[1].into()]).unwrap();
    stream.write_all(&[SOCKS_VERSION, 0]).unwrap();
    stream.read_exact(&mut [0; 10]).unwrap();
    stream.write_all(&[SOCKS_VERSION, 0, 0, 1, 0, 0, 0, 0, 0, 0]).unwrap();
}

fn read_request(stream: &mut TcpStream, is_proxied: bool) -> Request {
    let mut first_byte = [0];
    if stream.peek(&mut first_byte).is_ok() && first_byte == [SOCKS_VERSION] {
        accept_socks_connection(stream);
        return read_request(stream, true);
    }
    let lines: Vec<_> =
        BufReader::new(&*stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    if lines[0].starts_with("CONNECT") {
        stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
        return read_request(stream, true);
    }
    let range_start = lines
        .iter()
        .find_map(|line| line.to_lowercase().strip_prefix("range: bytes=")?.trim_end_matches('-').parse().ok());
    let path = lines[0].split(' ').nth(1).unwrap().to_owned();
    Request { is_proxied: is_proxied || path.starts_with("http"), path, range_start }
}

/// Sends `body` with a `Content-Length` of `length`. `status` may carry further header lines.
pub fn send_response(stream: &mut TcpStream, status: &str, length: usize, body: &[u8]) {
    // The client may close the connection first.
    let _ = write!(stream, "HTTP/1.1 {status}\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n")
        .and_then(|()| stream.write_all(body));
}

/// The file, or the requested range of it.
pub fn serve_file(stream: &mut TcpStream, request: &Request, file: &[u8]) {
    match request.range_start {
        None => send_response(stream, "200 OK", file.len(), file),
        Some(range_start) => {
            let status =
                format!("206 Partial Content\r\nContent-Range: bytes {range_start}-{}/{}", file.len() - 1, file.len());
            send_response(stream, &status, file.len() - range_start, &file[range_start..]);
        }
    }
}
