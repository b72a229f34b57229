from django.contrib import admin
from django.urls import path

from django_deadletter import views

urlpatterns = [
    path("admin/", admin.site.urls),
    path("metrics", views.metrics),
    path("health", views.health),
]
