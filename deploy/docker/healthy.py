"""healthy.py PART: succeeds if the API server finds that part of Airflow well.

`airflow jobs check` says the same, at the cost of importing Airflow every few seconds in every container.
"""

import http.client
import json
import sys

server = http.client.HTTPConnection("api-server", 8080, timeout=15)
server.request("GET", "/api/v2/monitor/health")
part = json.load(server.getresponse())[sys.argv[1]]
print(part)
sys.exit(part["status"] != "healthy")
