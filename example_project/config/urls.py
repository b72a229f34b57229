from django.contrib import admin
from django.urls import include, path
from shop import views

from django_deadletter.views import health

urlpatterns = [
    path("", views.home, name="home"),
    path("webhook/<int:order_id>/", views.webhook, name="webhook"),
    path("export/<int:job_id>/", views.export, name="export"),
    path("health", health),
    path("admin/", admin.site.urls),
    path("", include("django_prometheus.urls")),
]
